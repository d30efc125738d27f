import json

import numpy as np
from interface import Detector

from sedna_like.compat.core.joint_inference import JointInference

miner = JointInference.get_hem_algorithm_from_config(threshold_img=0.9)
job = JointInference(estimator=Detector, hard_example_mining=miner)
print(json.dumps([job.inference(np.array(image)) for image in ([[1.0]], [[0.5, 0.25]])]))
