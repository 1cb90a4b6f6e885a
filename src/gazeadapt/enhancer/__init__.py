"""A face enhancer that keeps the gaze, and the parts of Real-ESRGAN that it is trained with."""

from gazeadapt.enhancer.degradations import degrade
from gazeadapt.enhancer.gaze_keeping import GazeKeepingEnhancer
from gazeadapt.enhancer.loss_networks import UNetDiscriminator, load_vgg19
from gazeadapt.enhancer.quality import Quality

__all__ = ["GazeKeepingEnhancer", "Quality", "UNetDiscriminator", "degrade", "load_vgg19"]
