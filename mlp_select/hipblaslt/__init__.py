"""How hipBLASLt describes a call: in its logs, as arguments, and as columns of output."""
