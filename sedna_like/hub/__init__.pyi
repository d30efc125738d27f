from .admin import list_jobs as list_jobs
from .admin import show_job as show_job
from .admin import stop_job as stop_job
from .admin import submit_job as submit_job
from .server import Hub as Hub
