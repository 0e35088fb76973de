"""Writing YAML that PyYAML, Tensile's loader and our own all read back with the same types."""

from typing import Any

import yaml

from mlp_select.files.yaml_reader import plain_scalar


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # An alias is fatal to Tensile's loader.


def _represent_text(dumper: Any, text: str) -> yaml.Node:
    looks_typed = not isinstance(plain_scalar(text), str)
    style = "|" if "\n" in text else "'" if looks_typed else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)


def _represent_list(dumper: Any, items: list[Any]) -> yaml.Node:
    inline = not any(isinstance(item, dict | list | str) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=inline)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(tuple, lambda dumper, items: _represent_list(dumper, list(items)))


def dump_yaml(value: Any) -> bytes:
    """Return YAML. Floats look like `1.0e-05`, the one form that every loader takes as a number."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, width=100, encoding="utf-8")
