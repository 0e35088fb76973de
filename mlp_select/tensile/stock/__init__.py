"""An installed hipBLASLt's library folder: its shards, and the picks of its selection tree."""

from mlp_select.tensile.stock.folder import StockLibrary, find_library, installs, open_library
from mlp_select.tensile.stock.lookup import Lookup

__all__ = ["Lookup", "StockLibrary", "find_library", "installs", "open_library"]
