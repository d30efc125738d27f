import json
import sys

from interface import Detector

from sedna_like.compat.common.config import BaseConfig, Context
from sedna_like.compat.core.incremental_learning import IncrementalLearning
from sedna_like.compat.datasources import TxtDataParse

job = IncrementalLearning(estimator=Detector)
if sys.argv[1] == "train":
    data = TxtDataParse(data_type="train")
    data.parse(BaseConfig.train_dataset_url)
    job.train(train_data=data, step=float(Context.get_parameters("step")))
elif sys.argv[1] == "evaluate":
    data = TxtDataParse(data_type="test")
    data.parse(BaseConfig.test_dataset_url)
    print(json.dumps(job.evaluate(data, class_names=["helmet"])))
else:
    print(json.dumps(job.inference([1.0])))
