# Apache Kafka's jars, for the tests that run a real broker.
kafka=3.9.1
if [ "$(cat .tools/kafka/installed 2>/dev/null)" != "$kafka" ]; then
    rm -rf .tools/kafka
    mkdir -p .tools/kafka
    cat >.tools/kafka/pom.xml <<POM
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>ce-gateway</groupId>
  <artifactId>test-broker</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>$kafka</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
POM
    mvn --batch-mode --quiet --file .tools/kafka/pom.xml -DoutputDirectory=libs \
        org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies
    echo "$kafka" >.tools/kafka/installed
fi
