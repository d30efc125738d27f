from interface import Detector

from sedna_like.compat.core.joint_inference import BigModelService

BigModelService(estimator=Detector).start()
