"""A profile as text."""

from kvpipe_megatron.planning.profile import PartProfile, Profile
from kvpipe_megatron.report.formatting import escape_unprintable, format_bytes, format_duration
from kvpipe_megatron.report.text import format_table, join_lines, join_sections, wrap_paragraph


def format_profile(profile: Profile) -> str:
    """Return a row for each measured part of `profile`."""
    rows = [
        {
            "part": name.replace("_", " "),
            "forward": format_duration(part.forward_ns / 1e9),
            "backward": format_duration(part.backward_ns / 1e9),
            "kept": format_bytes(part.kept_bytes),
            "transient": format_bytes(part.transient_bytes),
        }
        for name, part in vars(profile).items()
        if isinstance(part, PartProfile)
    ]
    update = profile.update
    return join_sections(
        wrap_paragraph(
            f"Measured on {escape_unprintable(str(profile))}: medians for one micro-batch."
        ),
        join_lines(
            format_table(rows, left_aligned={"part"}),
            f"Optimizer: {update.ns / update.parameters:.3g} ns a parameter, once a step.",
        ),
    )
