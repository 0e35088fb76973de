"""Tables with named columns: a CSV, a Parquet file, a DataFrame or an Arrow table.

pyarrow loads each as an `InputTable`, `tools` renames another tool's columns, `layout` finds what
each column is for, and `long` or `wide` fills a `LongTable`. The modules `header`, `layout`,
`problems`, `rows`, `tools` and `units` import neither pandas nor pyarrow, since `select` uses them.
"""
