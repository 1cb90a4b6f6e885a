"""Converts an adapter to and from the saved format."""

from functools import partial
from typing import TYPE_CHECKING, Any

from gazeadapt._torch.averaging import average_weights
from gazeadapt._torch.modules import ModelOrFactory, build_module, get_changed_weights, get_weights
from gazeadapt._torch.tensors import Tensors, add_prefix, select_by_prefix
from gazeadapt.calibration import Calibration
from gazeadapt.calibration.storage import compute_fingerprint
from gazeadapt.enhancer.gaze_keeping import get_enhancer_spec, rebuild_enhancer
from gazeadapt.ensemble.checkpoint_ensemble import get_member_states, pack_profile, unpack_profile
from gazeadapt.ensemble.stored_model import build_template, describe_model, get_custom_model
from gazeadapt.hub.mixin import list_required_arguments, restore_weights
from gazeadapt.hub.store import CALIBRATED_FORMAT, EXTENDED_FORMAT, Config
from gazeadapt.source_free.methods import get_settings, restore_method
from gazeadapt.source_free.report import Report

if TYPE_CHECKING:
    from gazeadapt.source_free.adapter import SourceFreeAdapter


def pack_adapter(adapter: "SourceFreeAdapter") -> tuple[Config, Tensors, str]:
    """Return the configuration, the tensors and a summary for the model card."""
    source, members, spec = adapter._source, adapter._members, get_enhancer_spec(adapter._enhancer)
    config = describe_model(source[0]) | {
        "format_version": EXTENDED_FORMAT,
        "needs": list_required_arguments(
            model=get_custom_model(source[0]),
            input_fn=adapter._options.input_fn,
            output_fn=adapter._options.output_fn,
            enhancer=None if spec else adapter._enhancer,
        ),
        "enhancer": spec,
        "expects_enhancer": source.expects_enhancer,
        "members": len(source),
        "seed": adapter._options.seed,
        "method": adapter._method_name,
        "settings": get_settings(adapter._method),
        "merge_obstacle": adapter._merge_obstacle,
        "report": adapter._report and adapter._report.to_dict(),
    }
    tensors = add_prefix(get_weights(members.members), "members.") | pack_profile(source)
    tensors |= add_prefix(get_changed_weights(source.members, members.members), "source.")
    if not adapter._merge_obstacle:  # the user may have trained adapter.model further
        tensors |= add_prefix(get_changed_weights(adapter._pipeline.model, average_weights(list(members))), "model.")
    if adapter._enhancer is not None:
        tensors |= add_prefix(get_weights(adapter._enhancer), "enhancer.")
    summary = str(adapter._report or adapter)
    if adapter.calibration is not None:
        config["calibration"], state = adapter.calibration.pack()
        tensors |= add_prefix(state, "calibration.")
        summary += f"\n{adapter.calibration.report or ''}"
    return config, tensors, summary


def unpack_adapter[T: "SourceFreeAdapter"](
    cls: type[T], config: Config, tensors: Tensors, model: ModelOrFactory | None, options: dict[str, Any]
) -> T:
    restore = partial(restore_weights, build_template(config, model), origin="The saved model")
    states = get_member_states(config, tensors)
    source = (restore(state | select_by_prefix(tensors, f"source.{k}.")) for k, state in enumerate(states))
    if config["enhancer"] or "enhancer" in config["needs"]:
        state, custom = select_by_prefix(tensors, "enhancer."), options.get("enhancer")
        enhancer = rebuild_enhancer(config["enhancer"], state) if custom is None else build_module(custom)
        options["enhancer"] = restore_weights(enhancer, state, "The saved enhancer")
    method = restore_method(config["method"], config["settings"])
    adapter = cls(source, **{"method": method, "seed": config["seed"], "profile": unpack_profile(tensors)} | options)
    if "method" not in options:
        adapter._method_name = config["method"]
    adapter._source.expects_enhancer = config.get("expects_enhancer", False)
    adapter._report = config["report"] and Report.from_dict(config["report"])
    adapter._members = adapter._wrap_members([*map(restore, states)])
    adapter._merge_obstacle = config["merge_obstacle"]
    if edited := select_by_prefix(tensors, "model."):
        adapter._pipeline.model = restore(get_weights(adapter._pipeline.model) | edited).to(adapter._options.device)
    if state := select_by_prefix(tensors, "calibration."):
        calibration = Calibration.unpack(config["calibration"], state)
        if config["format_version"] == CALIBRATED_FORMAT:  # it stores no fingerprint
            calibration.fingerprint = compute_fingerprint(adapter._pipeline.model, adapter._enhancer)
        adapter._pipeline = adapter._pipeline.with_calibration(calibration.to(adapter._options.device))
    return adapter
