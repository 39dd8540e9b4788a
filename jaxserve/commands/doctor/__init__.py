"""`jaxserve doctor`: checks the machine, the kernels and perhaps a model. It goes on after a failure where it can."""

from jaxserve.commands.doctor import kernels, logits, machine, prompt
from jaxserve.commands.doctor.report import Report
from jaxserve.config import EngineConfig
from jaxserve.errors import StartupError
from jaxserve.runner.hosts import Hosts
from jaxserve.startup.device import open_devices
from jaxserve.startup.kernel_check import DeviceLostError
from jaxserve.startup.sized import size_model
from jaxserve.weights.hub import find_checkpoint


def diagnose(config: EngineConfig) -> Report:
    """`config.model` may be empty."""
    if config.nnodes > 1:
        raise StartupError("jaxserve doctor checks one host. Run it on each, without --nnodes.")
    report, hosts = Report(), Hosts(config)
    machine.check_installation(report)
    checkpoint, token_ids, device = None, None, None
    if config.model:
        with report.checking("prompt"):
            checkpoint = find_checkpoint(config.model, config.revision, config.download_dir)
            token_ids = prompt.check_prompt(report, config, checkpoint)
    with report.checking("devices"):
        device, mesh = open_devices(config, hosts)
        if not machine.check_devices(report, mesh):
            return report  # Whatever came next would wait behind the collective.
    if device is None:
        return report

    sized = None
    if checkpoint and token_ids:
        with report.checking("model"):
            sized = size_model(logits.for_one_request(config, len(token_ids)), checkpoint, hosts)
    with report.checking("kernels"):
        calls = kernels.calls_to_check(sized, config)
        try:
            kernels.report_kernels(report, calls, device.backend, mesh.local_devices[0])
        except DeviceLostError as error:
            report.fail("kernels", str(error))
            return report
    if sized and checkpoint and token_ids:
        with report.checking("logits"):
            logits.check_logits(report, sized, checkpoint, token_ids)
    return report
