"""Every private or undocumented name of a library that cellblock uses, and a check on them.

An override of a name that has gone is never called again, and nothing else would say so. Each entry
is `"module"` or `"module:object"`, with the names that it must have. Run as a script, this file
prints what is missing from `SANDBOX`.
"""

import importlib
import inspect
import re

# The prelude runs on any gateway's kernel, so these are looked for in the image and on the host.
PRELUDE = {
    "asyncio": "_enter_task _leave_task _get_running_loop _set_running_loop",
    "asyncio:BaseEventLoop": "_ready _thread_id",
    "codeop": "PyCF_ALLOW_INCOMPLETE_INPUT",
    "ipykernel.zmqshell:ZMQInteractiveShell": "_showtraceback init_user_ns showtraceback system",
    "IPython.core.compilerop:CachingCompiler": "flags format_code_name",
    "jupyter_client.session:Session": "pack",
}

SANDBOX = {
    # server/
    "jupyter_server.services.kernels.kernelmanager:MappingKernelManager": (
        "_kernels _check_kernel_id"
    ),
    "kernel_gateway.gatewayapp:KernelGatewayApp": "init_http_server init_signal init_webapp",
    "tornado.websocket:WebSocketProtocol13": "stream",
    # kernel/
    "_signal": "getsignal signal valid_signals",
    "asyncio:SelectorEventLoop": (
        "_close_self_pipe _make_self_pipe _csock _ssock _default_executor _signal_handlers"
    ),
    "ipykernel.ipkernel:IPythonKernel": (
        "_execute_sleep _forward_input _restore_input _input_request _publish_execute_input "
        "_publish_status shell_main"
    ),
    "ipykernel.zmqshell:ZMQInteractiveShell": (
        "_format_exception_for_storage _last_traceback _last_traceback_during_displayhook _tee "
        "safe_execfile safe_run_module"
    ),
    "IPython.core.async_helpers": "_AsyncIOProxy",
    "IPython.core.displayhook:DisplayHook": "do_full_cache log_output",
    "IPython.core.magics.execution:ExecutionMagics": "capture",
    "IPython.core.magics.script:ScriptMagics": "event_loop stop_event_loop",
    "IPython.external.pickleshare": "PickleShareDB",
    "jupyter_client.session:Session": "deserialize feed_identities msg send",
    "multiprocessing.util": "_args_from_interpreter_flags _finalizer_registry",
    "tqdm.notebook": "IProgress",
    # kernel/forksafety/
    "asyncio:BaseEventLoop": "_scheduled",
    "joblib.externals.loky.backend.resource_tracker": "_resource_tracker",
    "joblib.externals.loky.process_executor:ProcessPoolExecutor": (
        "_call_queue _executor_manager_thread _flags _pending_work_items _processes"
    ),
    "joblib.externals.loky.reusable_executor": "_executor",
    "logging": "_handlerList",
    "multiprocessing.process": "_children",
    "multiprocessing.queues:Queue": "_thread",
    "multiprocessing.resource_tracker": "_resource_tracker",
    "multiprocessing.resource_tracker:ResourceTracker": "_fd _pid",
    "multiprocessing.synchronize:SemLock": "_cleanup",
    "multiprocessing.util:Finalize": "_callback",
    "tqdm._monitor": "TMonitor",
    "weakref:finalize": "_registry",
    # fonts.py
    "matplotlib._mathtext:UnicodeFonts": "_get_font _get_glyph",
    "matplotlib.font_manager:FontManager": "_find_fonts_by_props",
    "matplotlib.font_manager:FontProperties": "_from_any",
}

# pyproject.toml holds those that the controller imports to the minor release that was tested.
HOST = {
    "docker.types.daemon:CancellableStream": "_response",
    "httpx._main": "",
    "mcp.types.version": "HANDSHAKE_PROTOCOL_VERSIONS",
    "pydantic:BaseModel.__init__": "__pydantic_base_init__",
    "rich.console": "_is_jupyter",  # The kernel corrects this, where `packages` has added rich.
    "sse_starlette.sse:AppStatus": "enable_automatic_graceful_drain",
    "uvicorn:Server": "handle_exit shutdown",
    "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol": (
        "cycle loop scope transport on_headers_complete on_message_begin send_400_response shutdown"
    ),
}


def missing(table):
    gone = []
    for place, names in table.items():
        module, _, path = place.partition(":")
        try:
            owner = importlib.import_module(module)
            for part in filter(None, path.split(".")):
                owner = getattr(owner, part)
        except (ImportError, AttributeError):
            gone.append(place)
        else:
            gone += [f"{place}.{name}" for name in names.split() if not _has(owner, name)]
    return gone


def _has(owner, name):
    """An instance's attribute is found where one of its classes assigns it."""
    if hasattr(owner, name):
        return True
    classes = inspect.getmro(owner)[:-1] if inspect.isclass(owner) else ()
    assignment = re.compile(rf"\bself\.{name}\b[^=\n()]*=(?!=)")
    return any(assignment.search(inspect.getsource(each)) for each in classes)


if __name__ == "__main__":
    print(missing(PRELUDE) + missing(SANDBOX))
