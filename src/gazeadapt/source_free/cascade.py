"""A stream's corrections at the sites after its roots."""

import math
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from gazeadapt._torch.activations import Corrections
from gazeadapt._torch.moments import Affine, Moments, compute_alignment, compute_displacement
from gazeadapt._torch.outputs import compute_rms
from gazeadapt._torch.sites import Site
from gazeadapt.source_free.references import SourceStatistics
from gazeadapt.source_free.shift import compute_shrinkage

MAX_FRAMES = 192  # for each site
BLOCK_SIZE, FIRST_BLOCK_SIZE = 8, 2  # frames between updates, and until every site has a correction
MIN_HEAD_FRAMES = 24
MIN_SPREAD = 0.7  # of the source's outputs; narrower labels have less
MAX_OFFSET = 0.6  # of the outputs from the source's, in their standard deviations; narrower labels lie further


class Cascade:
    """Aligns the early sites to the source over a sliding window, and the middle ones while the labels look broad."""

    def __init__(self, sites: Sequence[Site] = ()):
        self.sites = list(sites)
        self.corrections: Corrections = {}
        self._windows: dict[str, Moments] = {}
        self._queued = defaultdict[str, list[Moments]](list)
        self._depth, self._frame_count, self._has_broad_labels = 1, 0, False

    def list_measured(self) -> list[str]:
        """Return the names of the sites to measure in the next batch: one depth more than is corrected already."""
        return [site.name for site in self._list_active() if site.depth <= self._depth or site.is_head]

    def add_frames(self, measured: dict[str, Moments], statistics: SourceStatistics) -> None:
        """Record the same frames at each site, and update the corrections whenever a block is complete."""
        for name, moments in measured.items():
            self._queued[name].append(moments)
        self._frame_count += max(map(len, measured.values()), default=0)
        is_complete = all(map(self._has_window, self._list_active()))
        if self._frame_count >= (BLOCK_SIZE if is_complete else FIRST_BLOCK_SIZE):
            self._update_corrections(statistics)

    def _has_window(self, site: Site) -> bool:
        return site.name in self._windows

    def _list_active(self) -> list[Site]:
        return [site for site in self.sites if self._has_broad_labels or not site.is_middle]

    def _update_corrections(self, statistics: SourceStatistics) -> None:
        for name, parts in self._queued.items():
            earlier = [self._windows[name]] if name in self._windows else []
            self._windows[name] = Moments.concatenate([*earlier, *parts]).take(slice(-MAX_FRAMES, None))
        heads = {site.name: self._windows[site.name] for site in self.sites if site.is_head and self._has_window(site)}
        self._has_broad_labels = bool(heads) and all(_is_broad(statistics, *item) for item in heads.items())
        active = [site for site in self._list_active() if self._has_window(site) and not site.is_head]
        self._windows = {site.name: self._windows[site.name] for site in active}
        self.corrections = {
            name: _align_window(window, statistics.get_reference(name, window).moments)
            for name, window in self._windows.items()
        }
        self._depth = 1 + max((site.depth for site in active), default=0)
        self._windows |= heads
        self._queued.clear()
        self._frame_count = 0


def _is_broad(statistics: SourceStatistics, head: str, window: Moments) -> bool:
    if len(window) < MIN_HEAD_FRAMES:
        return False
    offset, spread = statistics.compare_outputs(head, window)
    return offset < MAX_OFFSET and spread > MIN_SPREAD


def _align_window(window: Moments, source: Tensor) -> Affine:
    """Align the window to `source`, but leave the fraction of its displacement that sampling error explains."""
    displacement = compute_displacement(pooled := window.pool(), source)
    error = compute_rms(window.compute_contributions(pooled)) / math.sqrt(max(1, len(window) - 1))
    return compute_alignment(pooled, source, (1 - compute_shrinkage(compute_rms(displacement), error)) * displacement)
