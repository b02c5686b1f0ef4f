from obsray.events import open_history
from obsray.runtime.node import launch
from tests.support.leaks import is_gone
from tests.support.waiting import wait_until


def test_the_end_of_the_cluster_stops_its_jobs(head, client):
    job = client.submit_job(entrypoint="echo $$; exec sleep 600")
    pid = int(wait_until(lambda: client.get_job_logs(job)).split()[0])
    launch.stop_node(head)
    assert is_gone(pid)
    (record,) = open_history().records("job", where={"label": job})
    assert record.state == "STOPPED"
