"""The detectors by name."""

from guardgen.detectors.aligntree import AlignTree
from guardgen.detectors.base import Detector
from guardgen.detectors.latentshield import LatentShield
from guardgen.detectors.tokenscan import TokenScan

DETECTORS: dict[str, type[Detector]] = {
    detector.name: detector for detector in (TokenScan, AlignTree, LatentShield)
}
