"""Tables with named columns: a CSV, a Parquet file, a DataFrame or an Arrow table.

Each becomes a `Table`. A tool's own columns are then renamed to the ones that `header` knows.
Importing these modules imports neither pandas nor pyarrow, except for `arrow`.
"""
