from .adapters.base import Adapter as Adapter
from .algorithms.base import Algorithm as Algorithm
from .algorithms.base import Prediction as Prediction
from .api import evaluate_sweep as evaluate_sweep
from .api import fit_model as fit_model
from .api import load_results as load_results
from .api import run_sweep as run_sweep
from .api import train_run as train_run
from .core.errors import InputError as InputError
from .core.errors import Unfinished as Unfinished
from .core.hparams import Hparam as Hparam
from .core.metrics import Metric as Metric
from .core.registry import register_adapter as register_adapter
from .core.registry import register_algorithm as register_algorithm
from .core.registry import register_backbone as register_backbone
from .core.registry import register_dataset as register_dataset
from .core.registry import register_hook as register_hook
from .core.registry import register_launcher as register_launcher
from .core.registry import register_metric as register_metric
from .core.registry import register_selector as register_selector
from .core.seeding import seed_hash as seed_hash
from .core.variants import Variant as Variant
from .hooks.base import Hook as Hook
from .results.dataframes import Results as Results
from .serving.model import Model as Model
from .serving.model_file import load_model as load_model

__version__: str
