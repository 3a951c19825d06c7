"""From stored replies to a verdict. docs/verdicts.md states the rules in words."""
