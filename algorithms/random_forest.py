"""A classifier of scikit-learn in one file. Try: --plugin algorithms/random_forest.py --algorithms RandomForest"""

from sklearn.ensemble import RandomForestClassifier

from domainbed_drm import Hparam, register_algorithm
from domainbed_drm.algorithms import ScikitLearnClassifier


@register_algorithm
class RandomForest(ScikitLearnClassifier):
    """Decision trees, each on its own resample of the pooled sources."""

    HPARAMS = {"forest_trees": Hparam(100), "forest_leaf_samples": Hparam(1, lambda r: int(2 ** r.uniform(0, 5)))}
    TRUSTED = ["sklearn.tree._tree.Tree"]

    def estimator(self):
        trees, samples = self.hparams["forest_trees"], self.hparams["forest_leaf_samples"]
        return RandomForestClassifier(trees, min_samples_leaf=samples)
