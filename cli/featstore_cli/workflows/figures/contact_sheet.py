"""The patches that `search` found, on one picture."""

from collections.abc import Iterable
from pathlib import Path

from featstore import drawing
from featstore.explore import Hit, SearchResult
from featstore.pixels.originals import Originals, SlideFolders
from featstore.storage.outputs import OutputKind, check_file, write_whole
from featstore.store import StoreLike, open_store
from featstore.store.set_names import set_title
from featstore_cli.workflows.figures.gallery import Tile, gallery

_SOFTWARE = "featstore search"
_SHEET = OutputKind("a contact sheet", lambda path: drawing.software_of(path) == _SOFTWARE)
_MOST_TILES = 500


class ContactSheet:
    """Made before the search, so that a wrong folder or a file in the way is refused at once."""

    def __init__(self, slides: SlideFolders, out: str | Path) -> None:
        self.path = Path(out).expanduser()
        check_file(self.path, "--out", _SHEET)
        self._originals = Originals(slides)

    def write(self, result: SearchResult, stores: Iterable[StoreLike]) -> list[str]:
        """Draws the query and its first 500 hits. Gives the slides whose files were not found."""
        opened, name = {store.name: store for store in map(open_store, stores)}, result.feature_set
        absent: dict[str, None] = {}

        def tile(hit: Hit, caption: str) -> Tile:
            slide = opened[hit.store][hit.slide]
            side = slide.space.sets[name].side_um
            picture = self._originals.patch(slide, slide.centers_of(name)[hit.row], side)
            if picture is None:
                absent[hit.slide] = None
            return Tile(picture, side, caption, hit.slide)

        hits = enumerate(result.hits[:_MOST_TILES], start=1)
        sections = {
            f"Query at {set_title(name)}": [tile(result.query, f"row {result.query.row}")],
            "Most similar, by cosine": [
                tile(hit, f"{rank}.  {hit.similarity:.3f}   row {hit.row}") for rank, hit in hits
            ],
        }
        write_whole(self.path, drawing.png(gallery(sections, columns=5), _SOFTWARE))
        return list(absent)
