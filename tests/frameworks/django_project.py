"""Django, set up once for this process, with real users in a real database."""

import io

import django
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.urls import path
from django.utils.functional import SimpleLazyObject

settings.configure(
    SECRET_KEY="for tests",
    ALLOWED_HOSTS=["*"],
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}},
    SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
    LOGGING_CONFIG=None,
    TIME_ZONE=None,
    USE_TZ=False,
)
django.setup()

User = get_user_model()

CAUDAL = "caudal.django.RateLimitMiddleware"
BY_HEADER = f"{__name__}.authenticate_by_header"


def user_in_header(request):
    from django.contrib.auth.models import AnonymousUser

    return User.objects.filter(username=request.headers.get("x-user")).first() or AnonymousUser()


def authenticate_by_header(get_response):
    def middleware(request):
        request.user = SimpleLazyObject(lambda: user_in_header(request))
        return get_response(request)

    return middleware


authenticate_by_header.async_capable = True


def configure(limiter, middleware=(BY_HEADER, CAUDAL)):
    settings.CAUDAL_LIMITER, settings.MIDDLEWARE = limiter, middleware


def route(views):
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": [path(url[1:], view) for url, view in views.items()]})


class _TidyHandler(ASGIHandler):
    async def read_body(self, receive):
        """Django leaves its temporary file open when a stream raises, and the warning would fail a later test."""
        with await super().read_body(receive) as body:
            return io.BytesIO(body.read())


def application(views, asgi=False):
    route(views)
    return _TidyHandler() if asgi else WSGIHandler()
