"""The rules' own documentation."""

import textwrap
from collections.abc import Collection

import click

from compilefix import Rule
from compilefix_cli.formats.text import join_sections


def render_list(rules: Collection[Rule]) -> str:
    return "\n".join(
        f"{click.style(rule.name.ljust(24), bold=True)}{rule.summary}" for rule in rules
    )


def render_page(rule: Rule) -> str:
    example = textwrap.indent(rule.example.rstrip(), "    ")
    return f"{click.style(rule.name, bold=True)}\n\n{rule.documentation}\n\nExample:\n\n{example}"


def render_markdown(rules: Collection[Rule]) -> str:
    rows = (f"| [{rule.name}](#{rule.name}) | {rule.summary} |" for rule in rules)
    return join_sections(
        ["# Rules", "", "`make docs` writes this page from the rules' own files."],
        ["| Rule | What it finds |", "|---|---|", *rows],
        *([f"## {r.name}\n\n{r.documentation}\n\n```python\n{r.example}```"] for r in rules),
    )
