"""A shop that takes an order in a view and confirms it in a worker. In this folder:

export DATABASE_URL=postgresql://... HEADRACE_BROKER__URL=amqp://...
python manage.py migrate --run-syncdb
python manage.py headrace run shop.handlers:worker &
gunicorn --preload shop.wsgi &
curl localhost:8000/orders -d item=kettle
curl localhost:8000/orders/1
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    execute_from_command_line()
