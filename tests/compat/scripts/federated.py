from interface import Classifier

from sedna_like.compat.common.config import BaseConfig, Context
from sedna_like.compat.core.federated_learning import FederatedLearning
from sedna_like.compat.datasources import CSVDataParse

data = CSVDataParse(data_type="train")
data.parse(BaseConfig.train_dataset_url, label="defect")
job = FederatedLearning(estimator=Classifier, aggregation="FedAvg")
epochs = int(Context.get_parameters("epochs", 1))
job.train(train_data=data, valid_data=data, epochs=epochs, learning_rate=1.0, batch_size=8)
print("answers", job.inference([[3, 0], [-3, 0]]).round().ravel().tolist())
