"""Importing this module fails, with advice, if torch is too old."""

import torch

# Only two parts are compared, so that builds such as 2.11.0a0+git1234 pass.
if [int(part) for part in torch.__version__.split(".")[:2]] < [2, 11]:
    raise ImportError(
        f"serrate needs torch 2.11 or later, but found {torch.__version__}. "
        "Run: pip install --upgrade 'torch>=2.11'"
    )
