"""The special values of Ollama's numeric parameters, in a Modelfile or a request. Pure."""

_COUNTS = ("top_k", "seed", "repeat_last_n", "mirostat", "num_predict", "num_gpu", "num_thread")
WHOLE_CONTEXT = 1 << 18  # for `repeat_last_n: -1`. The server sets four bytes aside for each
LARGEST_COUNT = (1 << 31) - 1


def as_llama_takes_it(name: str, value: float) -> float | None:
    """None is for no limit, or for the server's own choice."""
    if name == "repeat_penalty" and value <= 0:  # meant as none, and refused by llama-server
        return 1
    if name not in _COUNTS:
        return value
    count = int(value)
    if name == "repeat_last_n" and count < 0:
        return WHOLE_CONTEXT
    if name == "seed":
        return count if count == -1 else count % (1 << 32)
    if count < 0 and name == "top_k":
        return 0
    if count < 0 or (count == 0 and name in ("num_predict", "num_thread")):
        return None
    return min(count, LARGEST_COUNT)
