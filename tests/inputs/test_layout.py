import pytest

from kvpipe_megatron.errors import KVPipeError
from kvpipe_megatron.inputs.megatron.layout import parse_layout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tt|ttL", "must be E"),
        ("Etx|tL", "must be E"),
        ("Ett|m|tL", "must be E"),
        ("Ettm|L", "every m and L on the last"),
        ("Ett|t|tL", "3 stages do not divide over 2 ranks"),
        ("E(t*99999|)*99999L", "limits are 4096 layers"),
        ("Et*999999999|L", "limits are 4096 layers"),
    ],
)
def test_invalid_layout_raises(text, message):
    with pytest.raises(KVPipeError, match=message):
        parse_layout(text, 2)
