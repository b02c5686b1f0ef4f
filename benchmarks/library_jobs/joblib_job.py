"""A grid search of scikit-learn's."""

import joblib
import timing
from ray.util.joblib import register_ray
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC


def job():
    register_ray()
    search = GridSearchCV(SVC(), {"C": [0.1, 1, 10], "gamma": [0.0001, 0.001]}, cv=3, n_jobs=-1)
    with joblib.parallel_backend("ray"):
        search.fit(*load_digits(return_X_y=True))
    return {"best": search.best_params_, "scores": search.cv_results_["mean_test_score"].round(6).tolist()}


timing.run(job)
