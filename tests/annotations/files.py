"""Small synthetic annotation files, as text."""

import json


def square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]


def feature(coordinates, name="Tumor", kind="Polygon", **properties):
    properties = {"objectType": "annotation", "classification": {"name": name}} | properties
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def qupath(*features):
    return json.dumps({"type": "FeatureCollection", "features": features})


def asap(*shapes, groups=""):
    """Each shape is its group, its type and its points. The points are written out of order."""
    text = ""
    for group, kind, points in shapes:
        lines = [f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(points)]
        text += (
            f'<Annotation Name="a" Type="{kind}" PartOfGroup="{group}"><Coordinates>'
            f"{''.join(lines[1::2] + lines[::2])}</Coordinates></Annotation>"
        )
    return (
        f"<ASAP_Annotations><Annotations>{text}</Annotations>"
        f"<AnnotationGroups>{groups}</AnnotationGroups></ASAP_Annotations>"
    )


def region(points, kind=0, negative=0, text=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    return (
        f'<Region Type="{kind}" Text="{text}" NegativeROA="{negative}">'
        f"<Vertices>{vertices}</Vertices></Region>"
    )


def aperio(*layers):
    """Each layer is its name, then its regions."""
    text = "".join(
        f'<Annotation Id="{n}" Name="{name}"><Regions>{"".join(regions)}</Regions></Annotation>'
        for n, (name, *regions) in enumerate(layers, 1)
    )
    return f"<Annotations>{text}</Annotations>"


def ndpa(kind, content):
    return (
        '<annotations><ndpviewstate id="1"><title>Tumor</title><x>5</x><y>5</y>'
        f'<annotation type="{kind}">{content}</annotation></ndpviewstate></annotations>'
    )
