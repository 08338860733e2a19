"""The shell of an HTML report: one file that asks the network for nothing."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from headway.report.table import printable


def render(template: Path, **values: object) -> str:
    """The template extends `page.html`. Every value that is not `Markup` is escaped."""
    environment = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template(template.name).render(**values)
