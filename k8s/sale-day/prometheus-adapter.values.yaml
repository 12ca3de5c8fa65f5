# Written by Headrace. Change the config and write it again, or patch it from a kustomize overlay.
# Values for the prometheus-adapter chart. Prometheus must scrape the broker's queues.
rules:
  external:
    - seriesQuery: '{__name__=~"rabbitmq_(detailed_)?queue_messages", vhost="/", queue="checkout"}'
      resources:
        namespaced: false
      name:
        as: sale-checkout-backlog
      metricsQuery: max({__name__=~"rabbitmq_(detailed_)?queue_messages", vhost="/", queue="checkout"})
    - seriesQuery: '{__name__=~"rabbitmq_(detailed_)?queue_messages", vhost="/", queue="checkout"}'
      resources:
        namespaced: false
      name:
        as: sale-checkout-arrivals
      metricsQuery: sum(rate(rabbitmq_queue_exchange_messages_published_total{vhost="/", queue="checkout"}[1m])) or sum(rate(rabbitmq_detailed_queue_exchange_messages_published_total{vhost="/", queue="checkout"}[1m])) or sum(rate(rabbitmq_queue_messages_published_total{queue_vhost="/", queue="checkout"}[1m])) or sum(rate(rabbitmq_detailed_queue_messages_published_total{queue_vhost="/", queue="checkout"}[1m])) or 0 * max({__name__=~"rabbitmq_(detailed_)?queue_messages", vhost="/", queue="checkout"})
