from .base import Domain as Domain
from .base import MultipleDomainDataset as MultipleDomainDataset
from .base import TensorDomain as TensorDomain
