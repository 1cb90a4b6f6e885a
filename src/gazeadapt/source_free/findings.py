"""The default method's reason codes, with the status and the sentences that a report gives for each."""

from gazeadapt.source_free.report import Status
from gazeadapt.source_free.shift import MIN_SAMPLES

_CONCLUSIONS = {
    "sensor_shift": "The correction was applied at {strength:.0%} strength.",
    "within_population": (
        "Other subjects or labels on the same sensor can cause such a difference. If the sensor is known to have "
        "changed, set assume_sensor_shift."
    ),
    "confounded_with_labels": (
        "The early layers' statistics follow the predictions, so a narrower range of labels can cause such a "
        "difference, and correcting that would add error."
    ),
    "narrow_labels": (
        "The labels look narrower than the source's, so only the early layers can be corrected. In a deep network, so "
        "small a correction of those alone adds error as often as it removes it."
    ),
    "unconfirmed": "The correction does not bring the layers after it nearer to the source, so it was not applied.",
    "too_few_samples": (
        "{usable_samples:.0f} samples remain without blank, repeated and outlying ones, and measuring a shift takes "
        f"{MIN_SAMPLES}."
    ),
    "no_statistics": "The model holds too few statistics of its source data to measure a shift. Record a profile.",
    "frozen_statistics": (
        "The first normalisation layer is frozen while other layers are trainable, so its running statistics may "
        "describe the pretraining data. Record a profile of the source data."
    ),
    "frozen_layers": "The early layers are frozen, or their weights cannot scale and offset each channel.",
    "unsupported_stream": "A stream follows convolutional networks only. Call fit again on recent samples.",
    "unsupported_model": "No layer after a measured input can take a per-channel correction.",
}
# Each sentence is written if its key is among the figures.
_MEASUREMENTS = {
    "statistic": (
        "At the first layer, {usable_samples:.0f} usable samples differ from the source by {shift:.2f} standard "
        "deviations. The test statistic is {statistic:.2f}, and a change of sensor has a weight of "
        "{sensor_probability:.0%}."
    ),
    "prediction_shift": (
        "Correcting the early layers shifts the predictions by {prediction_shift:.2f} standard deviations. A label "
        "shift of one standard deviation would account for {label_leakage:.2f}."
    ),
    "residual": "It leaves {residual:.0%} of the squared displacement of later layers.",
    "middle_weight": (
        "Aligning the later layers too changes their mean and spread by {late_change:.2f}. Narrow labels cause more, "
        "so those layers have a weight of {middle_weight:.0%}."
    ),
    "late_weight": (
        "Aligning every layer shifts them by a further {late_prediction_shift:.2f}, and has a weight of "
        "{late_weight:.0%}."
    ),
    "centring_weight": (
        "The outputs have {prediction_spread:.0%} of the source's spread, and {centring_weight:.0%} of their offset "
        "from the source's mean is removed."
    ),
}


def get_status(reason: str) -> Status:
    return "adapted" if reason == "sensor_shift" else "no_shift" if reason == "within_population" else "skipped"


def write_notes(reason: str, figures: dict[str, float]) -> list[str]:
    templates = [template for key, template in _MEASUREMENTS.items() if key in figures]
    return [template.format(**figures) for template in [*templates, _CONCLUSIONS[reason]]]
