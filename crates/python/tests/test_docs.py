"""The manual's examples, each page from top to bottom."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize("page", ["python.md", "quantisation.md"])
def test_examples(pytorch, page):
    examples = re.findall(
        r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.DOTALL | re.MULTILINE
    )
    assert examples
    names = {}
    for example in examples:
        if pytorch.device == "cuda" or "torch.cuda." not in example:
            exec(example.replace('device = "cuda"', f'device = "{pytorch.device}"'), names)  # noqa: S102
