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
    "tag": ("fusery.cli.releasing:TAG", "point a tag at a release, or show, list or delete tags"),
    "rollback": ("fusery.cli.releasing:ROLLBACK", "return a tag to the release that it had before"),
    "revoke": ("fusery.cli.releasing:REVOKE", "make clients refuse a build"),
    "history": ("fusery.cli.auditing:HISTORY", "search the audit log"),
    "diff": ("fusery.cli.auditing:DIFF", "show what differs between two builds or releases"),
    "why": ("fusery.cli.auditing:WHY", "say why a build was not a cache hit"),
    "verify": ("fusery.cli.upkeep:VERIFY", "check the audit log, every blob, and rebuilds"),
    "gc": ("fusery.cli.upkeep:GC", "delete what no tag, history or running job reaches"),
    "keys": ("fusery.cli.upkeep:KEYS", "show, rotate or retire a service's signing keys"),
    "serve": (SERVER, "start a whole service: the API and a worker"),
    "api": (SERVER, "start the API alone"),
    "worker": (SERVER, "start a worker alone"),
    "token": ("fusery.cli.tokens:TOKEN", "create, list and revoke a service's tokens"),
    "replay": (SERVER, "run again the step that a compiler crash left behind"),
}
