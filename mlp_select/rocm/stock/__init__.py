"""An installed hipBLASLt's library folder: its shards, and the picks of its selection tree."""
