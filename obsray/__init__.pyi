from obsray import (
    actor as actor,
    cluster_utils as cluster_utils,
    dag as dag,
    events as events,
    exceptions as exceptions,
    experimental as experimental,
    job_config as job_config,
    remote_function as remote_function,
    runtime_context as runtime_context,
    runtime_env as runtime_env,
    types as types,
    util as util,
)
from obsray.api.calls import (
    cancel as cancel,
    get as get,
    get_actor as get_actor,
    kill as kill,
    put as put,
    wait as wait,
)
from obsray.api.cluster_info import (
    available_resources as available_resources,
    cluster_resources as cluster_resources,
    nodes as nodes,
)
from obsray.api.decorators import method as method, remote as remote
from obsray.api.lifecycle import (
    LoggingConfig as LoggingConfig,
    init as init,
    is_initialized as is_initialized,
    shutdown as shutdown,
)
from obsray.api.runtime_context import get_gpu_ids as get_gpu_ids, get_runtime_context as get_runtime_context
from obsray.base.version import __version__ as __version__
from obsray.explain.api import timeline as timeline, why as why
from obsray.explain.profile_api import diff as diff, memory as memory, profile as profile, top as top
from obsray.runtime.session.generators import (
    DynamicObjectRefGenerator as DynamicObjectRefGenerator,
    ObjectRefGenerator as ObjectRefGenerator,
)
from obsray.runtime.session.identifiers import (
    ActorID as ActorID,
    JobID as JobID,
    NodeID as NodeID,
    PlacementGroupID as PlacementGroupID,
    TaskID as TaskID,
    WorkerID as WorkerID,
)
from obsray.runtime.session.refs import ObjectRef as ObjectRef
