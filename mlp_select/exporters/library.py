"""Export `library.yaml`, which is the `MLPClassification` library that Tensile loads."""

import logging

from mlp_select.files.yaml_files import dump_yaml
from mlp_select.model.selector import Selector
from mlp_select.rocm.mlp_classification import encode_node

log = logging.getLogger(__name__)


def encode_library(selector: Selector) -> bytes:
    """Return the file's content. It is the same as that in the selector's folder."""
    content = dump_yaml(encode_node(selector))
    if selector.ranges is not None:
        log.warning(
            "the library holds the network without its %d size ranges, so past Tensile's clamp it "
            "can pick other kernels than the selector does",
            len(selector.ranges.boxes),
        )
    return content
