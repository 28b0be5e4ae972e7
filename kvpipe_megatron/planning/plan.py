"""The planner's result."""

from dataclasses import dataclass, field

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.planning.job import Job
from kvpipe_megatron.planning.options import PlanOptions
from kvpipe_megatron.planning.partition import Partition
from kvpipe_megatron.planning.sharing import Sharing, build_sharing


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A partition and the shared layers, with the job that they were chosen for."""

    job: Job
    partition: Partition
    sharing: Sharing
    options: PlanOptions = field(default_factory=PlanOptions)  # the estimate uses its hardware

    def __post_init__(self) -> None:
        self.partition.validate_layer_count(len(self.job.model.layers))
        if self.partition.has_slices:
            self.partition.validate_slice_offsets(
                self.job.model.sublayer_widths, self.job.workload.tp
            )
        planned, baseline = self.partition, self.job.partition
        keeps_schedule = planned.virtual_stages == baseline.virtual_stages
        if planned.pp != baseline.pp or not (keeps_schedule or self.options.interleave == "auto"):
            raise KVPipeError(
                f"The plan has PP {planned.pp} with {planned.virtual_stages} stages a rank, "
                f"but its job has PP {baseline.pp} with {baseline.virtual_stages}. "
                "Plan again for this job."
            )
        self.job.with_virtual_stages(planned.virtual_stages)  # validates the micro-batch count
        if self.sharing != build_sharing(self.job.model, self.sharing.layers):
            raise KVPipeError(
                f"The (layer, source) pairs are {self.sharing.pairs}, but a source must be the "
                "nearest earlier unshared attention layer. Plan again for this model."
            )

    @property
    def scheduled_job(self) -> Job:
        """The job with this plan's number of virtual stages."""
        return self.job.with_virtual_stages(self.partition.virtual_stages)

    @property
    def baseline(self) -> "Plan":
        """The same job as the host would run it."""
        options = self.options.with_1f1b_schedule
        return Plan(job=self.job, partition=self.job.partition, sharing=Sharing(), options=options)
