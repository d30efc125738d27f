"""The schema that an aggregator and its first sites settle on, without a connection."""

from sedna_like.federated.edge.site_data import SiteData
from sedna_like.federated.logic.roster import Applicant
from sedna_like.federated.logic.state import JobState
from sedna_like.settings.peers import AggregatorSettings
from sedna_like.settings.policy import PolicySettings, SitePolicy


def site_data(data, min_count=1):
    return SiteData(SitePolicy(PolicySettings(min_count=min_count)), data, None)


def joined(sites, declared=None, **settings):
    """Return the state of a job to which these `SiteData` have connected."""
    settings = {"job": "job", "workers": len(sites), "schema": declared} | settings
    state = JobState(AggregatorSettings(**settings), 0, None, declared)
    for name, site in sites.items():
        state.connect(name, Applicant("", False, site.description.with_texts()))
    return state


def answer_queries(state, sites, now=0):
    """Let `sites` answer until nobody asks them, and return each site's queries and answers."""
    asked = {name: [] for name in sites}
    while state.advance(now) is None and state.schema is None:
        tasks = [(name, task) for name in sites for task in state.tasks_for(name)]
        if not tasks:
            break
        for name, task in tasks:
            query = state.open_query(name, task.round)
            asked[name].append((query, sites[name].answer(query)))
            state.take_answer(name, asked[name][-1][1])
    return asked


def settled(data, declared=None, min_count=1, **settings):
    """Return the schema for some sites' data, given by their names."""
    sites = {name: site_data(each, min_count) for name, each in data.items()}
    state = joined(sites, declared, **settings)
    answer_queries(state, sites)
    return state.schema
