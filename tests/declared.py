"""Holds what a job exported to the declaration in `otel_torch._schema`."""

from otel_torch._schema import names

TYPES = {"string": str, "int": int, "double": float, "boolean": bool}
METRICS = {metric.name: metric for metric in names.METRICS}
ANYWHERE = {*names.IDENTITY, names.OVERFLOW}


def departures(telemetry):
    """Each name, attribute, type or value that was not declared."""
    found = set()
    for span in telemetry.spans:
        found.update(_of(span, names.span_type(span.name, span.attributes)))
    for point in telemetry.points:
        found.update(_of(point, METRICS.get(point.name)))
    return sorted(found)


def _of(item, declaration):
    if declaration is None:
        yield f"{item.name} is not declared"
        return
    for key, value in item.attributes.items():
        if key not in declaration.attributes and key not in ANYWHERE:
            yield f"{item.name} is not declared to have {key}"
            continue
        declared = names.ATTRIBUTES[key]
        items = value if isinstance(value, list) else [value]
        wanted = TYPES[declared.type.removesuffix("[]")]
        if isinstance(value, list) != declared.type.endswith("[]") or any(type(each) is not wanted for each in items):
            yield f"{key} on {item.name} is not {declared.type}"
        elif declared.values and value not in declared.values.meanings:
            yield f"{key} on {item.name} is not declared to be {value}"
