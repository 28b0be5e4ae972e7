"""The result of `kvpipe plan`: a plan beside its alternatives, as text or as JSON."""

from kvpipe_megatron.planning import recommendations
from kvpipe_megatron.planning.comparisons import compare_with_alternatives
from kvpipe_megatron.planning.plan import Plan
from kvpipe_megatron.report import json_output, tables
from kvpipe_megatron.report.alternatives import format_alternative, format_interleave_hint
from kvpipe_megatron.report.comparison_tables import format_comparison_table
from kvpipe_megatron.report.launch_flags import format_launch_instructions
from kvpipe_megatron.report.text import join_lines, join_sections, wrap_paragraph


class PlanReport:
    """`plan`, which is saved in `plan_file`. Other options are tried only with `search`."""

    def __init__(self, plan: Plan, plan_file: str | None, *, search: bool) -> None:
        self._plan, self._plan_file, self._search = plan, plan_file, search
        self._comparison = compare_with_alternatives(plan, search=search)
        self._prediction = self._comparison.rows[-1].estimate
        self._repartition = recommendations.find_repartition_alternative(plan) if search else None

    def build_record(self) -> json_output.Record:
        record = json_output.build_plan_record(self._plan, self._prediction, self._plan_file)
        interleave = (
            recommendations.find_interleave_alternative(self._plan) if self._search else None
        )
        alternatives = {"repartition_hint": self._repartition, "interleave_hint": interleave}
        hints = {
            key: row and json_output.build_row_record(row) for key, row in alternatives.items()
        }
        return record | json_output.build_comparison_record(self._comparison) | hints

    def format_text(self) -> str:
        plan, prediction = self._plan, self._prediction
        unshared = recommendations.find_unshared_alternative(plan) if self._search else None
        hints = [
            format_alternative(other, "--") for other in (self._repartition, unshared) if other
        ]
        if self._search and (interleave_hint := format_interleave_hint(plan, "--")):
            hints.append(interleave_hint)
        summary = tables.format_plan_summary(plan, prediction)
        return join_sections(
            tables.format_heading(plan.job, plan.options),
            tables.format_stage_table(plan, prediction),
            tables.format_rank_table(plan, prediction),
            format_comparison_table(self._comparison),
            join_lines(summary, *(wrap_paragraph(f"Hint: {hint}", "  ") for hint in hints)),
            format_launch_instructions(plan, self._plan_file),
        )
