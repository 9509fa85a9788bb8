"""The compatibility suite: Kafka's clients and tools against three brokers, of Millrace or of Apache Kafka."""
