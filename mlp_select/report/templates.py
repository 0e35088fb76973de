"""The one way in which the reports fill their HTML templates."""

import jinja2


def render(template: str, **values: object) -> str:
    """Fill a template of this folder. Every value is escaped, so a user's text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlp_select.report", "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(**values)
