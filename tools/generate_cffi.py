"""Writes the C source of the cffi module, with declarations taken from the header and the glue.

usage: generate_cffi.py HEADER GLUE OUTPUT
"""

import contextlib
import io
import re
import sys
from pathlib import Path

import cffi

_CALLBACKS = """
extern "Python" void py_release(void*);
extern "Python" void py_warn(int32_t, const char*);
extern "Python" DdpError* py_job_save(void*, DdpJobState*);
extern "Python" DdpError* py_job_load(void*, DdpJobState*);
extern "Python" DdpError* py_job_on_group(void*, DdpGroup*);
extern "Python" DdpError* py_job_function(void*, DdpSlice*);
extern "Python" int64_t py_thread_order(void);
extern "Python" void py_call_hook(void*, const char*);
extern "Python" void py_work_done(void*, const DdpError*);
extern "Python" int32_t py_ddp_failed(void*, const DdpError*);
extern "Python" DdpError* py_presync_hook(void*);
extern "Python" DdpError* py_comm_hook(void*, DdpGradBucket*, DdpWork**);
"""


def header_declarations(header: str) -> str:
    """Return the header without what cffi cannot parse: all directives but numeric constants."""
    header = re.sub(r"#ifdef __cplusplus\n.*?#endif\n", "", header, flags=re.DOTALL)
    return re.sub(r"^#(?!define \w+ \d+$).*$", "", header, flags=re.MULTILINE)


def glue_declarations(glue: str) -> str:
    """Return a prototype for each `static` function whose name starts with `glue_`."""
    heads = re.findall(r"^static ([\w *]+\bglue_\w+\([^)]*\)) \{", glue, flags=re.MULTILINE)
    return "".join(f"{head};\n" for head in heads)


def main(header_path: str, glue_path: str, output: str) -> None:
    """Write the module `ddpffi._cffi`."""
    header = Path(header_path).read_text(encoding="utf-8")
    glue = Path(glue_path).read_text(encoding="utf-8")
    builder = cffi.FFI()
    builder.cdef(header_declarations(header) + glue_declarations(glue) + _CALLBACKS)
    builder.set_source("ddpffi._cffi", glue)
    with contextlib.redirect_stdout(io.StringIO()):
        builder.emit_c_code(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
