"""Every `import torch` calls this module, so it must cost nothing unless a variable is set."""

import os

SWITCH_VARIABLE = "DDPFFI_REPLACE_GLOO"


def on_torch_import() -> None:
    """Replace Gloo, or prepare to join a running job, if the environment asks for that."""
    if "DDPFFI_JOIN" in os.environ:
        from ddpffi._torch import patches

        patches.stand_in_if_joining()
    text = os.environ.get(SWITCH_VARIABLE, "")
    word = text.strip().lower()
    if word in ("", "0", "false", "no", "off"):
        return
    if word not in ("1", "true", "yes", "on"):
        raise ValueError(f"{SWITCH_VARIABLE} must be 1 or 0, but is {text!r}")
    from ddpffi._torch import patches

    patches.replace_gloo()


def replace_gloo() -> None:
    """From now on, run on ddpffi each new torch.distributed group that would have used Gloo.

    Every rank must call it before it makes the group. Processes that this one starts later inherit
    the switch. A second call changes nothing.

    `group._get_backend(torch.device("cpu")).name()` then gives "ddpffi". A `ProcessGroupGloo` that
    is constructed directly still passes `isinstance`, copies CUDA tensors through CPU memory, and
    may join the ranks of different jobs.
    """
    # Torch must be imported before the module below: see `when_torch_is_imported`.
    import torch  # noqa: F401

    from ddpffi._torch import patches

    patches.replace_gloo()
    os.environ[SWITCH_VARIABLE] = "1"
