"""What the tests share."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
WHEELS = CHECKOUT / ".cache/wheels"

# A file name that means something to HTML, a terminal and Markdown.
HOSTILE = "<img src=x onerror=alert(1)>\x1b[2J|`x`\n.txt"
