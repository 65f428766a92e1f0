"""Who is asking."""

from dataclasses import dataclass

from fusery.errors import ForbiddenError


@dataclass(frozen=True)
class Actor:
    name: str = "anonymous"  # as the audit log gives it: PROJECT/NAME within a project
    project: str | None = None  # the only one that it may touch, or None for all

    def sees(self, project: str | None) -> bool:
        """None stands for what belongs to no single project."""
        return self.project is None or self.project == project

    def owns(self, who: str | None) -> bool:
        """Whether a job, or the build that it made, was asked for within this actor's reach."""
        return self.project is None or (who or "").startswith(f"{self.project}/")

    def check(self, project: str | None) -> None:
        if not self.sees(project):
            raise ForbiddenError(
                f"this token is limited to the project '{self.project}'",
                hint=f"write names as {self.project}/MODEL:TAG, or use another token",
            )
