"""What a server tells of its chat template."""

from typing import Any


def drops_reasoning(props: Any) -> bool:
    """Whether an answer to /props says that the reasoning of earlier turns is left out.

    False proves nothing: a server may not say, or a request may turn the keeping off.
    """
    abilities = props.get("chat_template_caps") if isinstance(props, dict) else None
    return isinstance(abilities, dict) and abilities.get("supports_preserve_reasoning") is False
