"""Every command, in the order of `fusery --help`. Only the one that runs is imported."""

SERVER = None  # a command of the server's, found among the `fusery.commands` entry points

# The name, where its Command is, and what it does.
COMMANDS: dict[str, tuple[str | None, str]] = {
    "compile": ("fusery.cli.compiling:COMPILE", "compile a model for one or more targets"),
    "run": ("fusery.cli.running:RUN", "run a model on inputs from .npy or .npz files"),
    "explain": ("fusery.cli.explaining:EXPLAIN", "show what the compiler does with a model"),
    "pull": ("fusery.cli.shipping:PULL", "write a model as one .fsy file, for fy.load"),
    "export": ("fusery.cli.shipping:EXPORT", "write a model as a C library and a native runner"),
    "tune": ("fusery.cli.tuning:TUNE", "search for the fastest schedules, and share them"),
    "serve": (SERVER, "start a whole service: the API and a worker"),
    "api": (SERVER, "start the API alone"),
    "worker": (SERVER, "start a worker alone"),
    "token": ("fusery.cli.tokens:TOKEN", "create, list and revoke a service's tokens"),
    "replay": (SERVER, "run again the step that a compiler crash left behind"),
}
