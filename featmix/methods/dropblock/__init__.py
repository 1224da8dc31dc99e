"""DropBlock (Ghiasi, Lin and Le, 2018)."""

from featmix.augment.settings import Phase, SitesSettings, register_method
from featmix.settings import setting


@register_method("dropblock")
class DropBlockSettings(SitesSettings):
    implementation = "featmix.methods.dropblock.method:DropBlock"
    phase, order = Phase.FEATURE, 20
    needs = frozenset({"grid"})

    sites: list[str] | None = setting(None, "the layers that lose squares; null: the last 2 stages")
    rate: float = setting(0.1, "fraction of a map that the squares would cover", minimum=0, below=1)
    size: int = setting(4, "side of a square, in positions of the map", minimum=1)
