from django.apps import AppConfig


class HeadraceConfig(AppConfig):
    name = "headrace.integrations.django"
    label = "headrace"
