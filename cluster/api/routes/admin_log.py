"""The route that reads the admin log."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import page
from raykorn.cluster.api.routes.context import PAGE, Admin, Count, PageSize
from raykorn.protocol.views import AdminEntryView

PAGE_TEXT = 2**22  # characters; the summary of one `config apply` can be long

router = APIRouter(prefix="/v1")


@router.get("/admin-log", **documented(list[AdminEntryView]))
async def admin_log(
    request: Request,
    service: Admin,
    since: Annotated[float, Query(ge=0, le=2**40)] = 0,
    after: Count = 0,
    limit: PageSize = PAGE,
) -> Response:
    """One page, oldest first, from the Unix time `since` on. `Link` names the next."""
    rows = await service.read(lambda journal: journal.events.admin_log(since, after, limit + 1))
    entries, size = [], 0
    for id, entry in rows[:limit]:
        entries.append(AdminEntryView(id, *entry))
        size += len(entry.text)
        if size >= PAGE_TEXT:
            break
    following = {"after": entries[-1].id} if 0 < len(entries) < len(rows) else {}
    return page(request, entries, None, **following)
