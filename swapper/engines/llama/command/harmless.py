"""The settings of llama-server that can't change what a cache holds. Any other may."""

import re

_FLAGS = re.compile(
    # Sampling, and what is made of a reply
    r"-(s|l|j|jf|bs|n|r|sp)|--(samplers|sampl(er|ing)-seq|seed|ignore-eos|temp(erature)?|top-[kp]"
    r"|min-p|top-n-?sigma|xtc-(probability|threshold)|typical(-p)?|repeat-last-n"
    r"|(repeat|presence|frequency)-penalty|adaptive-(target|decay)|dynatemp-(range|exp)"
    r"|dry-(multiplier|base|allowed-length|penalty-last-n|sequence-breaker)|mirostat(-lr|-ent)?"
    r"|logit-bias|(grammar|json-schema)(-file)?|backend-sampling|(n-)?predict|reverse-prompt"
    r"|special|reasoning-(format|budget|budget-message))"
    # Threads, and how the weights are read
    r"|-(t|C|Cr)b?d?|-(lm|dio|ndio)|--(threads-http|numa|load-mode|mlock|check-tensors"
    r"|(spec-draft-)?(threads|cpu-mask|cpu-range|cpu-strict|prio|poll)(-batch)?(-draft)?"
    r"|(no-)?(mmap|direct-io|warmup))"
    # How much is drafted
    r"|--((spec-)?draft-(n-max|n-min|p-min|p-split)|draft(-n|-max|-min)?)"
    # Logs
    r"|-(v|lv)|--(verbose|verbosity|log-(disable|file|colors|verbose|verbosity|prompts-dir)"
    r"|(no-)?(log-(jsonl|prefix|timestamps)|perf))"
    # The HTTP server
    r"|-(a|to|hft)|--(alias|tags|host|port|reuse-port|path|timeout|sse-ping-interval|metrics|props"
    r"|(no-)?(slots|(web)?ui(-mcp-proxy)?|cors-credentials)|(web)?ui-config(-file)?"
    r"|cors-(origins|methods|headers)|api-key(-file)?|ssl-(key|cert)-file|hf-token|offline)"
    # Where caches are kept, and when
    r"|-(cram|sps|cb|nocb)|--(cache-ram|slot-save-path|slot-prompt-similarity|sleep-idle-seconds"
    r"|(no-)?(cache-idle-slots|cont-batching))"
)
# A variable is named after its flag, but for these.
_VARIABLES = re.compile(
    r"LLAMA_ARG_(ENDPOINT_(METRICS|PROPS|SLOTS)|STATIC_PATH|THINK(_BUDGET(_MESSAGE)?)?|DIO)"
    r"|LLAMA_CACHE|HF_TOKEN|OMP_NUM_THREADS"
)


def is_flag(name: str) -> bool:
    return _FLAGS.fullmatch(name) is not None


def is_variable(name: str) -> bool:
    flag = re.sub(r"^LLAMA_(ARG_)?", "--", name).lower().replace("_", "-")
    return is_flag(flag) or _VARIABLES.fullmatch(name) is not None


def is_setting(key: str) -> bool:
    """Whether a key of config.ini, which is a bare flag or a variable, is harmless."""
    return is_flag(f"-{key}") or is_flag(f"--{key}") or is_variable(key)
