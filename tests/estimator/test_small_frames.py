"""A frame of a few rows takes a cheaper route through the estimator, with the same results."""

import warnings

import numpy as np
import pytest
from customers import BASIC_FEATURES, make_customers
from local_runs import QUICK_RECIPE

from ensemble_lib import EnsembleClustering, InputError
from ensemble_lib.io.frames import predict_small_frame

FRAME = make_customers().select([*BASIC_FEATURES, "joined"]).to_pandas()


@pytest.fixture(scope="module")
def estimator():
    with warnings.catch_warnings(action="ignore"):
        return EnsembleClustering(3, method=QUICK_RECIPE, features=list(FRAME)).fit(FRAME)


@pytest.mark.parametrize(
    ("frame", "is_read_as_records"),
    [
        (FRAME, True),
        (FRAME.convert_dtypes().astype({"plan": "category", "joined": "M8[s]"}), True),
        (FRAME.astype({"age": np.float32}), False),
        (FRAME.rename(columns=str.upper), False),
    ],
)
def test_single_rows_get_the_labels_of_the_fit(estimator, frame, is_read_as_records):
    assert (predict_small_frame(estimator.model_, frame[:1]) is not None) == is_read_as_records
    labels = np.concatenate([estimator.predict(frame.iloc[[row]]) for row in range(-15, 0)])
    np.testing.assert_array_equal(labels, estimator.labels_[-15:], strict=True)


def test_invalid_input_gets_the_errors_of_a_large_frame(estimator):
    with pytest.raises(InputError, match="holds numbers but also 'old'"):
        estimator.predict(FRAME[:1].assign(age="old"))
    with pytest.raises(InputError, match="no column 'age'"):
        estimator.predict(FRAME[:1].drop(columns="age"))
